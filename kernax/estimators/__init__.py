"""scikit-learn's protocol: validation, labels, class pairs, probabilities and warnings."""
