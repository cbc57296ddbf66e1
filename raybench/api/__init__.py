"""What `import raybench` offers. Each name is imported on first use."""
