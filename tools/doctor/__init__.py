"""`run.sh doctor`: will it work here, what fits, and how long will it take?"""
