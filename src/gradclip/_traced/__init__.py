"""The step over immutable arrays, which the JAX, TensorFlow and Keras faces share."""
