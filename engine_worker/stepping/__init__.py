"""What runs beside the model: slots, token budgets and the step. It sees ids and no text."""
