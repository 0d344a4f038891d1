"""What `import reloom` offers. The commands take the same settings, from the same table."""
