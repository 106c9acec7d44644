"""One model for all ids that predicts a row from its id's earlier rows."""
