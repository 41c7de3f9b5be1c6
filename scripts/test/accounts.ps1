# The mock's accounts, and the two calls that look them up.

# In the order in which Windows searches for a name that has no domain. The last field is the SID_NAME_USE.
$Accounts = @(
    '|Everyone|S-1-1-0|5'
    'BUILTIN|Administrators|S-1-5-32-544|4'
    'BUILTIN|Users|S-1-5-32-545|4'
    '|LAB-PC|S-1-5-21-1-2-3000000000|3'
    'LAB-PC|alice|S-1-5-21-1-2-3000000000-1001|1'
    'LAB-PC|RDMA Users|S-1-5-21-1-2-3000000000-1002|4'
    "LAB-PC|Pr$([char] 0xFC)fer|S-1-5-21-1-2-3000000000-1003|4"
    'CORP|Domain Admins|S-1-5-21-7-8-9-512|2'
    'CORP|RDMA Users|S-1-5-21-7-8-9-2001|2'
) | ConvertFrom-Csv -Delimiter '|' -Header Domain, Name, Sid, Kind

function ConvertTo-SidByte([string] $Sid) {
    $authority, $rest = $Sid.Substring(4) -split '-'
    [byte[]] (@(1, @($rest).Count, 0, 0, 0, 0, 0, $authority) + @($rest | ForEach-Object { [BitConverter]::GetBytes([uint32] $_) }))
}

# Returns a Win32 error. Both take a system, what is sought, two buffers with their sizes, and the kind.
function Invoke-Lookup([string] $Call, [object[]] $All) {
    $isByName = $Call -eq 'LookupAccountNameW'
    $found = $Accounts | Where-Object {
        if ($isByName) { $All[1] -in $_.Name, "$($_.Domain)\$($_.Name)" } else { "$(ConvertTo-SidByte $_.Sid)" -eq "$($All[1])" }
    } | Select-Object -First 1
    # ERROR_NONE_MAPPED, or ERROR_TRUSTED_RELATIONSHIP_FAILURE.
    if (-not $found) { return 1332 }
    if ($found.Domain -eq 'CORP' -and $Windows['IsOffline']) { return 1789 }
    if ($isByName) { ([byte[]] (ConvertTo-SidByte $found.Sid)).CopyTo($All[2], 0) } else { $null = $All[2].Append($found.Name) }
    $null = $All[4].Append($found.Domain)
    $All[6] = [int] $found.Kind
    0
}
