"""Recording a model's routes and replaying them, so that training follows the experts that sampling used."""
