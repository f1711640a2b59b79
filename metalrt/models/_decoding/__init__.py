"""Turns a Network into a decoder of many sequences, at one replay a round."""
