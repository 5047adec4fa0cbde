"""The layers' forwards, each a thin call of a C++ operator."""
