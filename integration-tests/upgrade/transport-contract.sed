# The changelog's renames in the transport contract, as far as the released manual and examples use it.
s/\bPlace::Waiting\b/QueueKind::Input/g
/transport::\{/s/\bPlace\b/QueueKind/
/transport::\{/s/\bAccepted\b/SendOutcome/
s/\bAccepted::/SendOutcome::/g
s/\bConfirmation::awaited\b/Confirmation::channel/g
s/\bsettings\.number\(/settings.take_number(/
