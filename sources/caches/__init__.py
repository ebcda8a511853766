"""What a source is decoded into, once: frames or latents, physics scenes, and the vectors of instructions."""
