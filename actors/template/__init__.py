"""The job's code: recording it, importing it, and the templates that actors fork from."""
