"""The frameworks' layers, written on the ops."""
