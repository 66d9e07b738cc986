"""The rules as classes with their references' signatures."""
