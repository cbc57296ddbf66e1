"""Has a reader for each kind of file. None holds a corpus in memory, unless its format forces that."""
