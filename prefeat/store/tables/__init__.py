"""Each stage's input table, and what follows from its inputs. Arrow is imported only to read or write one."""
