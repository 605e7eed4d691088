"""Real devices, here or over ssh or adb, reached through one small program that is pushed to them."""
