# The RoCE port's settings and its firewall rule. Load filter.ps1 first.

$RoceRuleName = 'ibbus-RoCEv2-In'
$RocePort = 4791
$MostRocePeers = 64
# The local address of a multicast packet is its group.
$MulticastRange = '224.0.0.0-239.255.255.255'

# Returns nothing for what is not four decimal bytes. IPAddress.Parse would take 10.1, and read 010 as 8.
function ConvertFrom-Dotted([string] $Text) {
    if ($Text -notmatch '^((0|[1-9][0-9]{0,2})(\.(?!\z)|\z)){4}\z') { return }
    $number = 0L
    foreach ($byte in [int[]] $Text.Split('.')) {
        if ($byte -gt 255) { return }
        $number = $number * 256 + $byte
    }
    $number
}

# The subnet that holds an address, as the driver and the firewall both read it.
function Get-Subnet([string] $Address, [int] $Length) {
    $first = (ConvertFrom-Dotted $Address) -shr (32 - $Length) -shl (32 - $Length)
    $dotted = (24, 16, 8, 0 | ForEach-Object { ($first -shr $_) -band 255 }) -join '.'
    if ($Length -eq 32) { $dotted } else { "$dotted/$Length" }
}

function Get-UnicastProblem([string] $Text) {
    $number = ConvertFrom-Dotted $Text
    if ($null -eq $number) { return 'is not an IPv4 address. Write four numbers from 0 to 255 with no leading zeros, as in 192.168.1.20.' }
    $first = $number -shr 24
    if ($first -eq 127) {
        'is a loopback address, which no other machine can reach or have.'
    } elseif ($first -in 224..239) {
        'is a multicast address. Give the address of a machine.'
    } elseif ($first -eq 0 -or $first -ge 240) {
        'is not an address that a machine can have.'
    }
}

# Returns the settings that the options ask for, with the Problems that forbid them. Peers is empty for the default.
function Read-RoceOption([string] $Address, [string[]] $Peers, [bool] $HasPeers) {
    $roce = @{ Address = $Address.Trim().Trim('"', "'"); Peers = @(); Subnet = ''; Profile = 'Any'; Problems = @() }
    $own = @(Get-NetIPAddress -AddressFamily IPv4 -ErrorAction SilentlyContinue | Where-Object IPAddress -NotLike '127.*')
    $found = $own | Where-Object IPAddress -EQ $roce.Address | Select-Object -First 1
    $problem = Get-UnicastProblem $roce.Address
    if (-not $problem -and -not $found) {
        $choices = if ($own) { ($own | ForEach-Object { "$($_.IPAddress) ($($_.InterfaceAlias))" }) -join ', ' } else { 'none' }
        $problem = "is not an address of this machine, which has $choices."
    } elseif (-not $problem -and $found.AddressState -eq 'Duplicate') {
        $problem = 'is in use by another machine, so Windows does not use it.'
    } elseif (-not $problem -and -not $HasPeers -and $found.PrefixLength -notin 1..31) {
        $problem = "has the prefix length $($found.PrefixLength), so its subnet does not say who the peers are. Name them with -RocePeers."
    }
    if ($problem) {
        $roce.Problems += "-RoceAddress `"$($roce.Address)`" $problem"
    } else {
        $roce.Subnet = Get-Subnet $found.IPAddress $found.PrefixLength
        # A public network may hand out the same addresses. But a lab's cable with no router counts as public too.
        $network = Get-NetConnectionProfile -InterfaceIndex $found.InterfaceIndex -ErrorAction SilentlyContinue
        if ($network -and -not ($network | Where-Object NetworkCategory -EQ Public)) { $roce.Profile = 'Domain', 'Private' }
    }

    $entries = @("$Peers" -replace '\s*/\s*', '/' -split '[\s,;"'']+' | Where-Object { $_ })
    foreach ($entry in $entries) {
        $peer, $length = "$entry/32" -split '/', 2
        $problem = Get-UnicastProblem $peer
        if ($length -notmatch '^(([1-9]|[12][0-9]|3[0-2])/)?32\z') {
            $problem = 'needs a prefix length from 1 to 32 after the slash, as in 192.168.1.0/24.'
        }
        if ($problem) { $roce.Problems += "-RocePeers `"$entry`" $problem" } else { $roce.Peers += Get-Subnet $peer $length.Split('/')[0] }
    }
    $roce.Peers = @($roce.Peers | Select-Object -Unique)
    if ($HasPeers -and -not $entries) { $roce.Problems += "-RocePeers is empty. Leave it out to admit the address's own subnet." }
    if ($roce.Peers.Count -gt $MostRocePeers) {
        $roce.Problems += "-RocePeers has $($roce.Peers.Count) entries, and the driver takes $MostRocePeers. Use subnets, as in 192.168.1.0/24."
    }
    $roce
}

# The firewall's commands take finding nothing for an error, and do not see a script's $ErrorActionPreference.
function Get-RoceRule {
    try {
        Get-NetFirewallRule -Name $RoceRuleName -ErrorAction Stop
    } catch {
        if ($_.CategoryInfo.Category -ne 'ObjectNotFound') { throw }
    }
}

function Get-FirewallProblem {
    try { $null = Get-RoceRule } catch { "Windows Firewall does not answer: $_ Start its service, mpssvc." }
}

function Close-RoceFirewall {
    if (Get-RoceRule) { Remove-NetFirewallRule -Name $RoceRuleName -ErrorAction Stop }
}

# Does nothing without settings. -LocalOnlyMapping would be cheaper, but with it the firewall no longer
# tells senders apart once one has been admitted.
function Open-RoceFirewall([hashtable] $Roce) {
    if (-not $Roce) { return }
    $rule = @{
        Name = $RoceRuleName; DisplayName = 'ibbus RoCEv2 (UDP-In)'
        Description = 'Made by install.ps1 of ibbus. Its -NoRoce and uninstall.ps1 remove it.'
        Direction = 'Inbound'; Action = 'Allow'; Profile = $Roce.Profile; EdgeTraversalPolicy = 'Block'
        Protocol = 'UDP'; LocalPort = $RocePort; LocalAddress = $Roce.Address, $MulticastRange
        RemoteAddress = if ($Roce.Peers) { $Roce.Peers } else { $Roce.Subnet }
    }
    try {
        $null = New-NetFirewallRule @rule -ErrorAction Stop
    } catch {
        throw "Installed, but Windows Firewall refused the rule for RoCE, so no peer gets through: $_ Run the same command again, or use -NoRoce."
    }
}

# No settings turn the port off. The address goes first and comes last, so that it never stands with the wrong peers.
function Write-RoceSetting([hashtable] $Roce, [bool] $SendsUdp) {
    foreach ($name in 'RoceAddress', 'RocePeers', 'RoceUdpSend') {
        if ($null -ne (Get-RegistryValue $ParametersKey $name)) { Remove-ItemProperty -LiteralPath $ParametersKey -Name $name }
    }
    if (-not $Roce) { return }
    if ($Roce.Peers) { Write-RegistryValue $ParametersKey RocePeers String ($Roce.Peers -join ',') }
    if ($SendsUdp) { Write-RegistryValue $ParametersKey RoceUdpSend DWord 1 }
    Write-RegistryValue $ParametersKey RoceAddress String $Roce.Address
}

function Get-RoceReport {
    $address, $peers = (Get-RegistryValue $ParametersKey RoceAddress), (Get-RegistryValue $ParametersKey RocePeers)
    if ($address) {
        $how = if (Get-RegistryValue $ParametersKey RoceUdpSend) { ', and sends through its UDP socket' }
        "RoCE is on at $address, for $(if ($peers) { $peers } else { 'its own subnet' })$how. -NoRoce ends that."
    } else {
        'RoCE is off. -RoceAddress ADDRESS turns it on.'
    }
    try { $rule = Get-RoceRule } catch { if ($address) { "Windows Firewall does not answer: $_" }; return }
    if ($rule) {
        $ports, $scope = ($rule | Get-NetFirewallPortFilter), ($rule | Get-NetFirewallAddressFilter)
        "Firewall rule ${RoceRuleName}: $($rule.Action) $($ports.Protocol) $($ports.LocalPort) from $($scope.RemoteAddress -join ', ') " +
        "to $($scope.LocalAddress -join ', '). Profiles: $($rule.Profile -join ', '). Enabled: $($rule.Enabled)."
    } elseif ($address) {
        "The firewall rule $RoceRuleName is missing. Run install.ps1 with the RoCE options again to add it."
    }
}
