"""Times tropc beside its peers and beside this processor's add+max limit."""
