"""One module for each subject: its operations, their options and their text.

The parser is built from these modules, so they import what is slow to load only inside their functions.
"""
