// The limits that the ops of a speculative round share (ops/_round.py checks them).
#pragma once

enum RoundLimits { MAX_ROWS = 64, MAX_CANDIDATES = 32 };
