"""Tables, figures and the page over all of them, made from stored results alone."""
