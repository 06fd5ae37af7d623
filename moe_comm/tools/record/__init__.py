"""Recording a running job into a trace."""
