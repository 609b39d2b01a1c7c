"""A window and bits for each head: the choices, their prices, the program, and the search around it."""
