"""The ops of a speculative round: select, share rows, accept."""
