"""One run of `fit`, from a `Plan` to a `Fitted`. Knows no estimator."""
