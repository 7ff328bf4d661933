"""Any table as named columns and weights, validated once."""
