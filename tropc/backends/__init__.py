"""From a program to a checked library. No other package imports TVM."""
