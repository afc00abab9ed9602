"""Follows the trainers of other libraries."""
