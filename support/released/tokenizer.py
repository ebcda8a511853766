"""`model.Tokenizer` and `model.latent_grid`, which are now in train_tokenizer.py."""

from support import scripts

# By its path: a user's copy of the released trainer may have this very name, and come first on sys.path.
trainer = scripts.import_script(scripts.stock("tokenizer"))
Tokenizer = trainer.Tokenizer
latent_grid = trainer.latent_grid
