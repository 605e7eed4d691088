"""The intermediate forms: a graph of tensor operations, and the program of loop nests it lowers to."""
