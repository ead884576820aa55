"""Pure: a trace in, a verdict out. No English, no flags, and no look at the machine."""
