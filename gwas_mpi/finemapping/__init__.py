"""Fine-mapping: sums of single effects, each a closed form or a network, fitted by one IBSS loop."""
