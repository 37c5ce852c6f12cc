"""What is wrong with a labelled set of faces: `examination` on arrays, the owner's `corrections`, and `findings`."""
