from raybench.cli import console

console()
