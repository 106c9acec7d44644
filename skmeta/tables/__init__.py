"""All of the estimators for a flat table with an id column. The lower packages know no table."""
