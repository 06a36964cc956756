"""`oversub report`: a trace as a page, as JSON, or for Perfetto."""
