"""Any torch module as a function of its weights, and the padded batches that it runs on."""
