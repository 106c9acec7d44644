"""`validation_report`: one page about a model, for the person who must approve it."""
