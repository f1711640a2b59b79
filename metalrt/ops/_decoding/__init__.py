"""The private op that ends a round of the decoder, on the device."""
