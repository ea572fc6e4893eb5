"""Training. Read trainer.py (the optimisation step), then loop.py and pretraining.py (next-token prediction)."""
