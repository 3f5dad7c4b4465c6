from cake.core.trust.programs import Hook as Hook  # moved
