"""Sources work out what an input holds, cut it into blocks for the rule, and turn kept rows into output."""
