"""Networks with controlled switching of planes. docs/cspnn.md explains them."""

from tropc.nn.cspnn.classifier import CSPNNClassifier
from tropc.nn.cspnn.decomposition import compose, decompose
from tropc.nn.cspnn.factorisation import factorise
from tropc.nn.cspnn.layer import CSPNN
from tropc.nn.cspnn.picture import draw

__all__ = ["CSPNN", "CSPNNClassifier", "compose", "decompose", "draw", "factorise"]
