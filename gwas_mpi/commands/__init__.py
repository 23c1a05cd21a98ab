"""One module a command. Each opens a `Dataset`, claims its outputs, computes, and publishes.

`base.command` turns such a function into the public one, which takes the command's options as keyword arguments.
"""
