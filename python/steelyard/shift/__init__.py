"""Training and model selection under covariate shift."""
