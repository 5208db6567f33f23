"""Networks, their initialisers, and the perceptron."""
