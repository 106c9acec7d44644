"""The skorch net that meta-trains, and its objectives."""
