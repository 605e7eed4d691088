"""`--precision` and `--mul-free`: their options, the choice of a setting for each layer, and the error."""
