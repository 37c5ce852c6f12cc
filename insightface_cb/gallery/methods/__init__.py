"""From one identity's photos to the vectors that are searched: the paper's methods, and ours."""
