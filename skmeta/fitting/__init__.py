"""One run of `fit`, from a `Plan` to a `Fitted`, with the skorch net that trains."""
