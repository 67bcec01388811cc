"""The memory planner. A front end profiles the model, and carries out the plan."""
