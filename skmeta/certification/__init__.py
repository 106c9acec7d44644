"""Certificates for fitted models: from held-out tasks, and through pipelines and searches."""
