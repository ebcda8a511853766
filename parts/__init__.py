"""What stands around each model. A part takes the model's functions as arguments, and never imports a trainer."""
