"""What every other layer needs: errors, domains, special functions, tracing and control flow."""
