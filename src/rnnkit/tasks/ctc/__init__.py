"""From a CTC network's probabilities to text: the search, and the model of words that guides it."""
